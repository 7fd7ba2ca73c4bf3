"""Working inside other libraries. Each module here is imported when its library is first used with ours."""
