"""SGLang's own scheduler classes and pools, driven in one process on a CPU with no model.

`settings` says what to build, `engine` builds it, `scheduler` steps it, and `playback` plays a
trace. By hand:

with open_engine(Settings(shape="swa+mamba", policy="lru")) as engine:
    scheduler = Scheduler(engine)
    request = scheduler.submit(prompt, output)
    scheduler.run()
    engine.check_idle()
"""
