"""The smallest problem that needs a hidden layer: python examples/nn/xor.py"""

from symgraph import nn

X = [[0, 0], [0, 1], [1, 0], [1, 1]]
y = [0, 1, 1, 0]

net = nn.Sequential([nn.Dense(2, 3, "tanh"), nn.Dense(3, 1, "tanh")], seed=0)
# The output must saturate to reach 1, where gradients are tiny: so much momentum, and a small eps.
optimizer = nn.RMSProp(0.003, momentum=0.99, eps=1e-8, schedule=nn.cosine_decay(10_000))
trainer = nn.Trainer(net, loss="mean_squared_error", optimizer=optimizer)
trainer.fit(X, y, epochs=10_000, batch_size=4)

for inputs, output in zip(X, net.predict(X), strict=True):
    print(inputs, f"-> {output[0]:z.4f}")
print(f"loss {trainer.evaluate(X, y).loss:.3g}")
