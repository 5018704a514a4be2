"""`python -m shmcache` is the same program as `shmcache`."""

from shmcache.cli import main

if __name__ == "__main__":
    main(prog_name="shmcache")
