"""`python -m lrs`, which is also how `torchrun` and `accelerate launch` start it."""

from lrs.cli.main import main

if __name__ == "__main__":
    main()
