from lightx2v_xpu.attention.layer_state import Budget, LayerState


class Listener(LayerState):
    def __init__(self, budget=None):
        super().__init__()
        self.given, self.outcomes = budget or Budget(), []

    def budget(self, queries, keys):
        return self.given

    def record(self, outcome):
        self.outcomes.append(outcome)
