"""The fields of a namespace's description that are remarks, and no part of an engine's identity.

Their names begin with an underscore. Integrations write them, and `stats` and `doctor` read them.
"""

#: The namespaces that share this one's clears and quota. The pool reads it only as the first key.
ALIASES = "_aliases"
#: Entries of the form copy=digest, which spare the next engine on this node from hashing.
COPIES = "_copies"
#: The model's name as the user gave it.
MODEL = "_model"
#: Set on a namespace that shmcache 0.1 named, once engines write to another.
SUPERSEDED = "_superseded"
#: A sentence that says why the engine does not share.
WARNING = "_warning"

#: Ends the name of an engine's second client, which is in the namespace that shmcache 0.1 named.
UPGRADED_CLIENT = " (upgraded)"
