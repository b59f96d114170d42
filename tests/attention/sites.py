from lightx2v_xpu.attention.site import Budget, Site


class Listener(Site):
    def __init__(self, budget=None):
        super().__init__()
        self.given, self.outcomes = budget or Budget(), []

    def budget(self, queries, keys):
        return self.given

    def record(self, outcome):
        self.outcomes.append(outcome)
