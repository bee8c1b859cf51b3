"""The loop IR: loops, vectors and addresses, which a back end prints without deciding anything."""
