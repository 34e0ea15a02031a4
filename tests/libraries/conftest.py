"""Unedited programs that use other libraries. The `libraries` tox environment installs them."""

from importlib.metadata import entry_points
from importlib.util import find_spec

NEEDED = ["bitsandbytes", "diffusers", "lightning", "peft", "sentence_transformers", "trl"]
installed = all(map(find_spec, NEEDED)) and entry_points(group="torch.backends", name="phisdk")
collect_ignore_glob = [] if installed else ["test_*.py"]
