// This names the GPU targets that setup.py built the library for. `ops.built_architectures` reads
// it.
extern "C" {
__attribute__((visibility("default"))) const char* kvslice_architectures = KVSLICE_ARCHITECTURES;
}
