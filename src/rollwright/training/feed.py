"""The former interface of `FromReplay`, for those who have yet to switch."""
# ruff: noqa


class Feed:
    def __init__(self, strategy):
        self._strategy = strategy

    def __getattr__(self, name):
        return getattr(self._strategy, name)

    shelf = property(lambda self: self)
    writer = property(lambda self: self._strategy._writer)
    stored = property(lambda self: self._strategy._stored)
    goals = property(lambda self: self._strategy._goals)
    contents = filled = property(
        lambda self: self.buffer._contents, lambda self, new: self._strategy.take_back(new)
    )

    def prepare(self, writer, rollout):
        self._strategy.lend(rollout)

    def shapes(self, extras, n_envs):
        return self.buffer._allocator.shapes(extras, n_envs)
