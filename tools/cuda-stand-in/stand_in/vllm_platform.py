def platform_name():
    return None
