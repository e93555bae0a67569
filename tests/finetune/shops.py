"""Environments that a model of a few thousand parameters learns in seconds."""


class TeaShop:
    """One to three orders. Each must be answered with the shop's drink."""

    order, drink = "A hot drink, please.", "tea"

    def __init__(self, seed):
        self.left, self.success = 1 + seed % 3, True
        self.messages = [{"role": "user", "content": self.order}]

    @property
    def done(self):
        return not self.left

    def step(self, reply):
        self.left -= 1
        self.success &= self.drink in reply
        answer = "Bye." if self.done else self.order
        self.messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": answer}]


class CoffeeShop(TeaShop):
    order, drink = "A hot drink, thanks.", "coffee"


class Endless(TeaShop):
    done = False
