"""`bench quality`: whether an engine's answers hold up, whatever their speed."""
