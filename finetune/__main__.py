"""`accelerate launch -m hf_mod.finetune MODEL OUT ...`: the same as `hf-mod finetune`."""

import sys

from hf_mod.cli import main

main(["finetune", *sys.argv[1:]])
