"""`python -m fastlimit`."""

from fastlimit.cli import main

if __name__ == "__main__":
    main()
