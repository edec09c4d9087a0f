"""One module for each RPC of `store.proto`. What several of them share lies in the package above."""
