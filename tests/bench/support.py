class FakeTime:
    now = 0.0

    def perf_counter(self):
        return self.now

    def spend(self, ms):
        self.now += ms / 1000


CLOCK = FakeTime()
