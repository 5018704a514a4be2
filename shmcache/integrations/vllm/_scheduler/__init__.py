"""The connector's half that runs in vLLM's scheduler, and decides what to load and save.

scheduler.py      follows each request and each step, and calls on the rest
ranks.py          which worker holds which KV, and on which node
state.py          what is known of one request
controls.py       what a request asks for in `kv_transfer_params`
lookups.py        finds a request's hit, and waits for the tiers or for a prefill engine
shared_loads.py   makes requests with one prefix wait for one load
admission.py      keeps loads from crowding out the running requests
saves.py          decides what to save, and when
checkpoints.py    decides where recurrent state is saved
transfers.py      the jobs in flight, and the blocks that they hold
engine_blocks.py  every call on vLLM's block manager
accounting.py     tells the pool what was used, served and missed
endings.py        tells how a request ended, and records the trace
prefill_speed.py  measures how fast the engine computes
"""
