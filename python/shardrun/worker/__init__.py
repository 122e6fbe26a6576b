"""The models of transformers, for `shardrun train`. runtime/hosted/python_call.h describes the process."""
