"""The life of a request: submitting it, queueing it, ending it, and looking up its winner."""
