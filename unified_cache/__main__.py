"""`python -m unified_cache` is the `unified-cache` command."""

from unified_cache.tools.cli import main

if __name__ == "__main__":
    main(prog_name="unified-cache")
