"""Operations from values to values, on whichever device they lie."""
