"""Small models, each with its data. All are in float64, with dropout off."""

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from torch import nn


class Task(LightningModule):
    """`accumulates` makes it the reference: one process that accumulates the same micro-batches."""

    accumulates = None
    samples, batch_size = 20, 10

    def __init__(self):
        super().__init__()
        self.build()

    def build(self):
        pass

    def data(self):
        return [(torch.randn(6, dtype=torch.float64), torch.randint(3, ())) for _ in range(self.samples)]

    def loss(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        if self.accumulates is None:
            return self.loss(batch, batch_idx)
        return sum(self.loss(part, batch_idx) * share for part, share in self.parts(batch, self.accumulates))

    def parts(self, batch, count):
        keys = list(batch) if isinstance(batch, dict) else range(len(batch))
        for columns in zip(*(batch[key].tensor_split(count) for key in keys), strict=True):
            if len(columns[0]):
                columns = [column.clone() for column in columns]
                part = dict(zip(keys, columns, strict=True)) if isinstance(batch, dict) else columns
                yield part, len(columns[0]) / len(batch[keys[0]])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "step"}
        ]


class Mlp(Task):
    width, depth = 6, 4

    def build(self):
        width = self.width
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(width if at else 6, width), nn.Tanh()) for at in range(self.depth))
        )
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        return self.head(self.blocks(x))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class DeepMlp(Mlp):
    depth = 8


class Images(Task):
    samples, batch_size, side = 16, 8, 16

    def data(self):
        shape = 3, self.side, self.side
        return [(torch.randn(shape, dtype=torch.float64), torch.randint(3, ())) for _ in range(self.samples)]

    def forward(self, x):
        return self.net(x)


class ResNet(Images):
    samples, batch_size, side = 12, 12, 33

    def build(self):
        from torchvision.models.resnet import BasicBlock, ResNet

        class Narrow(ResNet):
            def _make_layer(self, block, planes, *args, **kwargs):
                return super()._make_layer(block, planes // 32, *args, **kwargs)

        self.net = Narrow(BasicBlock, [1, 2, 1, 1])
        self.net.fc = nn.Linear(16, 3)
        self.net.__class__ = ResNet


class Vit(Images):
    def build(self):
        from torchvision.models import VisionTransformer

        self.net = VisionTransformer(16, 8, 4, 2, 8, 16, num_classes=3)
        nn.init.normal_(self.net.heads.head.weight)


class UNet(Images):
    def build(self):
        def block(inputs, outputs):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs))

        self.down = nn.ModuleList([block(3, 4), block(4, 4)])
        self.middle = block(4, 4)
        self.up = nn.ModuleList([block(8, 4), block(8, 4)])
        self.out = nn.Conv2d(4, 3, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(F.relu(block(x), inplace=True))
            x = F.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1)).relu_()
        return self.out(x)

    def loss(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), batch[0])


class Gpt2(Task):
    layers, width, vocabulary, length, padded = 4, 8, 23, 7, True

    def build(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {"n_layer": self.layers, "n_embd": self.width, "n_head": 2, "n_positions": self.length}
        off = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
        self.net = GPT2LMHeadModel(GPT2Config(vocab_size=self.vocabulary, **sizes, **off))

    def data(self):
        rows = []
        for _ in range(self.samples):
            tokens = torch.randint(self.vocabulary, (self.length,))
            mask = torch.arange(self.length) < (
                torch.randint(3, self.length + 1, ()) if self.padded else 2**20
            )
            rows.append(
                {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}
            )
        return rows

    def loss(self, batch, batch_idx):
        # The model's own loss is in float32.
        logits = self.net(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


class Llama(Gpt2):
    def build(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}
        self.net = LlamaForCausalLM(LlamaConfig(vocab_size=self.vocabulary, **sizes))


class Mixtral(Gpt2):
    """Its loss needs what the model collects from every block by hooks."""

    def build(self):
        from transformers import MixtralConfig, MixtralForCausalLM

        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 3, "num_local_experts": 3}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 4}
        self.net = MixtralForCausalLM(
            MixtralConfig(vocab_size=self.vocabulary, **sizes, **heads, experts_implementation="eager")
        )

    def loss(self, batch, batch_idx):
        output = self.net(**batch, output_router_logits=True, output_hidden_states=True)
        return output.loss + sum(at * state.square().mean() for at, state in enumerate(output.hidden_states))
