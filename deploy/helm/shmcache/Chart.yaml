apiVersion: v2
name: shmcache
description: A node-local KV cache for LLM serving, in POSIX shared memory
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.29.0-0"
