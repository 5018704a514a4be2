"""The benchmark: `make bench`, or `python -m bench.client --help`.

parts/        one experiment each
peers/        one store each, behind the interface in peers/base.py
client.py     times a store's calls and checks the bytes, in a process of its own
bare.py       memcpy and the bare C loops of bare.c
payload.py    keys and values that can be made and checked anywhere
timing.py     rounds, medians and percentiles
processes.py  workers and servers; network.py keeps them off the network
targets.py    what shmcache must reach; report.py and plot.py show it

eviction.py and gpu.py are programs of their own.
"""
