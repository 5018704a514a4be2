"""The connector's half that runs in vLLM's scheduler, and decides what to load and save.

Start with `scheduler.py`, which follows each request and each step, and calls on the rest:

    ranks.py          which worker holds which KV, and on which node
    state.py          what is known of one request
    controls.py       what a request asks for in `kv_transfer_params`
    lookups.py        finds a request's hit, and waits for the tiers or for a prefill engine
    prefill_speed.py  measures how fast the engine computes
    admission.py      keeps loads from crowding out the running requests
    loads.py          starts and settles a load
    shared_loads.py   makes requests with one prefix wait for one load
    saves.py          decides what to save, and when
    checkpoints.py    decides where recurrent state is saved
    transfers.py      the jobs in flight, and the blocks that they hold
    engine_blocks.py  holds, frees and reserves vLLM's blocks
    accounting.py     tells the pool what was used, served and missed
    events.py         tells routers what the pool holds
    endings.py        tells how a request ended, and records the trace
"""
