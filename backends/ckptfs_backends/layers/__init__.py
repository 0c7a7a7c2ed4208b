"""The built-in layers: `cache+`, `encrypt+` and `throttle+`. Each is imported when first used."""
