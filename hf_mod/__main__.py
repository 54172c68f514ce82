from hf_mod.cli import main

main()
