"""`Store.load` and `Store.save`. Each format has a module, which is imported when a file first needs it."""
