"""Events as stored bytes."""
