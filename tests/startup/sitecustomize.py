"""Makes each Python process under `make test` collect garbage less often, and not at exit.

Those collections are a third of what a process spends on importing vLLM and ending, and the tests
start dozens of such processes.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
