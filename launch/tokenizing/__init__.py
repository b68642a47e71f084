"""The parts of launch/tokenize."""

import os

# Each worker is a process of its own, so the libraries' threads would only take memory.
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# Arrow's own allocator reserves address space by the gigabyte, which `ulimit -v` counts.
os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it would point out PyTorch's absence
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
