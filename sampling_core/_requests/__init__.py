"""Checks a request's values, reads other engines' request bodies, and encodes a request for a backend."""
