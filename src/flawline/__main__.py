"""`python -m flawline`, and so `torchrun -m flawline`."""

from flawline.cli import main

if __name__ == "__main__":
    main()
