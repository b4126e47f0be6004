"""Sharing one engine between robots: who is admitted, and whose request runs next."""
