"""The command `torchrun ... -m sapwood.selfcheck`."""

from sapwood.checks.cluster import main

if __name__ == "__main__":
    main()
