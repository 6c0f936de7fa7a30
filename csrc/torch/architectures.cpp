// The GPU targets that setup.py built this library for. `ops.built_architectures` reads them.
extern "C" {
__attribute__((visibility("default"))) const char* kvslice_architectures = KVSLICE_ARCHITECTURES;
}
