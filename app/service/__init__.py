"""What a request means, whatever carried it.

A transport gets the `Service` from its `Owner`, makes a `Call` for each request, and passes that to
an action of `reads`, `writes`, `history`, `summaries`, `models`, `predictions` or `health`. The
actions check access and limits and do the waiting, so a transport only decodes and encodes.
"""
