"""Runs one rank of `polyaccel compare`: `python -m polyaccel.compare SETTINGS [-m] script ...`."""

from polyaccel.compare.rank import main

if __name__ == "__main__":
    main()
