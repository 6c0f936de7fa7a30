"""This is vLLM's CPU worker, without the steps that need a C++ compiler."""

import os

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_kvslice.backends.cpu import internals


class KVSliceCpuWorker(CPUWorker):
    def init_device(self) -> None:
        internals.hide_triton()
        internals.sample_in_pytorch()
        # vLLM's sampler calls torch.compile even in eager mode.
        torch.compiler.set_stance("force_eager")
        share = len(os.sched_getaffinity(0)) // self.parallel_config.world_size
        torch.set_num_threads(max(1, min(torch.get_num_threads(), share)))
        super().init_device()
        # With nothing to compile and a cache of known size, a full-length pass only costs time.
        # In a pipeline, though, it is what allocates vLLM 0.26's receive buffers.
        if self.parallel_config.pipeline_parallel_size == 1:
            internals.skip_warm_up(self)
