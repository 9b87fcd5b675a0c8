"""From the files that a user names to the batches of every step.

`sources` finds the files, and `files` and `tables` read their `rows`. `formats` says which columns
hold the data, and `datasets` makes documents or `conversations` of them. `tokenising` stores their
tokens, with `templates` for conversations. The ranks read those through `sequences` or `packing`.
"""
