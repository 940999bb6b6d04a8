"""`python -m brograph` is the `brograph` command."""

from brograph.cli import main

if __name__ == "__main__":
    main()
