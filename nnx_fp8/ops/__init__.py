"""Operations on arrays that layers and models are built from. They hold no state."""
