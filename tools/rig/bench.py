def bench(): pass
def adapter(): pass
