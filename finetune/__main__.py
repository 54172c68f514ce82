"""`accelerate launch -m hf_mod.finetune MODEL OUT ...` stands for `python -m hf_mod finetune MODEL OUT ...`."""

import runpy
import sys

sys.argv.insert(1, "finetune")
runpy.run_module("hf_mod", run_name="__main__")
