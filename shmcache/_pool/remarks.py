"""The fields of a namespace's description that are remarks, and no part of an engine's identity.

Their names begin with an underscore. Integrations write them, and `stats` and `doctor` read them.
"""

#: Entries of the form copy=digest, which spare the next engine on this node from hashing.
COPIES = "_copies"
#: What keeps the engine from sharing across tensor-parallel sizes. It completes "with".
FIXED_SIZE = "_fixed_size"
#: The model's name as the user gave it.
MODEL = "_model"
#: Marks a description that the daemon has taken from its disk, which keeps only the model.
RESTORED = "_restored"
#: A sentence that says why the engine does not share.
WARNING = "_warning"
