"""The tensor IR: a def's statements as they were written, with symbolic sizes (`Def`) or fixed ones (`Concrete`)."""
