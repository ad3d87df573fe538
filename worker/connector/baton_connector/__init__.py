"""Relays vLLM's KV connector calls to the Baton worker that started it.

The worker makes every decision.
"""
