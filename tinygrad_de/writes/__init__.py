"""Writing to tensors. A view holds the values of the moment it was taken, and a write to it also reaches its source.

`parts` names elements and follows them back through a view, `ties` remembers sources, and `storing` does the write.
"""
