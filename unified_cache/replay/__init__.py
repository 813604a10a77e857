"""SGLang's own scheduler classes and pools, driven in one process on a CPU with no model.

with open_engine(Settings(shape="swa+mamba", policy="lru")) as engine:
    scheduler = Scheduler(engine)
    request = scheduler.submit(prompt, output)
    scheduler.run()
    engine.check_idle()
"""
