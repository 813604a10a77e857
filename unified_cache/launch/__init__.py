"""What a launch line would start, from the model's config and SGLang's own code.

`line` reads the line, and `dry_run` takes SGLang through its start-up. From there come the `facts`,
the `pool_sizes`, the verdict of `check`, and the replay that stands for that server (`serving`).
"""
