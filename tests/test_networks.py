import copy
from dataclasses import replace

import pytest
import torch
from monai.networks.nets import ResNet
from support import BUNDLES, nearest, read_json

from custom_nets import SegmentationLoss
from custom_nets.cascade.loss import modified_dice
from custom_nets.layers import fold_batch_norm
from data_prep.phantom import NODULES
from nodule_cad import Detector, InputError
from nodule_cad.detection.marks import Mark
from nodule_cad.engines.training.vgg import STAND_IN, load_vgg
from nodule_cad.store.configs import build, read_config
from nodule_cad.store.layout import CASCADE, FINDERS, PARTS, PIPELINE
from nodule_cad.store.networks import Networks, build_part, trained

ROOT = BUNDLES / PIPELINE


def test_the_paper_detector_has_the_printed_number_of_parameters():
    network, _ = build_part("detector", ROOT, ["paper.json"])
    assert sum(weight.numel() for weight in network.parameters()) == 9_618_523
    assert network.features(torch.zeros(1, 1, 32, 32, 32)).shape == (1, 128, 8, 8, 8)


def test_the_paper_cascade_has_the_printed_widths_and_takes_single_slices():
    networks = Networks.of(ROOT, paper=True).eval()
    assert [(down.conv.in_channels, down.conv.out_channels) for down in networks.lung.downs] == [
        (64, 128),
        (192, 256),
        (448, 512),
    ]
    assert [(up.conv.out_channels, up.conv.stride[0]) for up in networks.lung.ups] == [
        (512, 1),
        (256, 2),
        (128, 2),
        (64, 2),
    ]
    for part, maps in zip(CASCADE, (2, 1, 1), strict=True):
        assert getattr(networks, part)(torch.zeros(1, 1, 16, 32)).shape == (1, maps, 16, 32)


@pytest.mark.parametrize("overlay", ["dense_candidate.json", "dense_determiner.json", "dense_all.json"])
def test_table_8s_overlays_add_dense_links(overlay):
    networks = build(read_config(ROOT, "train.json", overlay), "network_def").eval()
    expected = {"lung", *read_json(ROOT / "configs" / overlay)["dense"]}
    assert {part for part in CASCADE if getattr(networks, part).dense} == expected
    assert networks(torch.zeros(1, 1, 2, 32, 32)).shape == (1, 1, 2, 32, 32)


@pytest.mark.parametrize(
    ("overlay", "weights"), [("mse", (0, 0)), ("mse_perceptual", (0.9, 0)), ("mse_perceptual_dice", (0.9, 0.999))]
)
def test_table_7s_overlays_choose_the_terms(overlay, weights, vgg_file):
    task = build({**read_config(ROOT, "train.json", f"loss_{overlay}.json"), "vgg_weights": str(vgg_file)}, "task")
    assert (task.loss.mse, task.loss.perceptual, task.loss.dice, task.loss.cross_entropy) == (0.9, *weights, 0)
    assert task.lung_weight == task.candidate_weight == 0


@pytest.mark.parametrize(
    ("part", "shape"),
    [*zip(PARTS, [(4, 32, 48), (12, 32, 48), (10, 32, 32), (1, 16, 24, 32), (2, 16, 32, 16)], strict=True)],
)
def test_folding_batch_norm_changes_no_output(part, shape):
    network, image = trained(build_part(part, ROOT)[0], BUNDLES / PARTS[part]).eval(), torch.rand(2, *shape)
    fold_batch_norm(folded := copy.deepcopy(network))
    assert not any("BatchNorm" in type(module).__name__ for module in folded.modules())
    torch.testing.assert_close(folded(image), network(image), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("hand_over", ["map", "ball"])
def test_the_last_loss_alone_moves_all_three_networks(hand_over):
    torch.manual_seed(0)
    networks, target = Networks.of(ROOT), torch.zeros(2, 1, 4, 32, 32)
    target[..., 12:18, 12:18] = 1
    *_, nodules = networks.maps(torch.rand(2, 4, 32, 32), 2, hand_over)
    SegmentationLoss(mse=0.9, perceptual=0, dice=0.999, bounded=True)(nodules[:, :1], target).backward()
    for part in CASCADE:
        assert next(getattr(networks, part).parameters()).grad.abs().max() > 0, part


@pytest.mark.parametrize("hand_over", ["map", "ball"])
def test_end_to_end_training_hands_the_determiner_what_inference_does(hand_over, phantom):
    """The last channel of the determiner's input, on the slice through one nodule."""
    networks, seen = trained(Networks.of(ROOT), ROOT).eval(), []
    networks.determiner.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, -1].detach()))
    stages = {**networks.stages, "determiner": replace(networks.stages["determiner"], hand_over=hand_over)}
    parts = {part: getattr(networks, part) for part in FINDERS}
    pipeline = replace(Detector(mode="cascade", precision="fp32").pipeline, networks=parts, stages=stages)
    search = pipeline.search(phantom)
    mark = nearest(pipeline.proposals(search, "candidate"), NODULES[1].center_lps_mm)
    with torch.inference_mode():
        pipeline.judged(search, [mark])
        slab = search.cubes([mark], (16, 224, 224), [1])[1][0]
        networks.maps(slab[None], 2, hand_over, window=32)
    in_inference, in_training = seen
    assert (in_inference - in_training).abs().sum() < 0.1 * in_inference.sum()


def test_paper_json_has_the_papers_hand_over_and_no_floor_on_proposals():
    for overlays, hand_over in (((), "ball"), (("paper.json",), "map")):
        for root in (ROOT, BUNDLES / PARTS["determiner"]):
            assert build({**read_config(root, "train.json", *overlays), "perceptual": 0}, "task").hand_over == hand_over
        assert build_part("determiner", ROOT, overlays)[1].hand_over == hand_over
    faint = [Mark((n, 0, 0), 5, detector=-9.0) for n in range(200)]
    stages = [build_part("detector", ROOT, overlays)[1] for overlays in ((), ("paper.json",))]
    assert [len(stage.worth_judging(faint, "detector")) for stage in stages] == [16, 200]


def test_modified_dice_has_a_gradient_on_an_empty_slice():
    half, empty = torch.full((1, 512, 512), 0.5, requires_grad=True), torch.zeros(1, 512, 512)
    assert modified_dice(half, empty, bounded=False) == 131_072
    (bounded := modified_dice(half, empty, bounded=True)).backward()
    assert 0.99 < bounded < 1 and half.grad.min() > 0
    assert modified_dice(torch.tensor([[[1.0, 1, 0]]]), torch.tensor([[[0.0, 1, 1]]]), bounded=True) == 0.5


def test_the_perceptual_term_uses_a_frozen_conv4_4(vgg_file):
    vgg = load_vgg(0.9, vgg_file, 12)
    assert vgg(torch.zeros(1, 1, 32, 32)).shape == (1, 512, 4, 4) and len(vgg.features) == 26
    assert not any(weight.requires_grad for weight in vgg.parameters())
    loss, logits = (
        SegmentationLoss(mse=0, perceptual=1, dice=0, bounded=True, vgg=vgg),
        torch.randn(1, 1, 32, 32, requires_grad=True),
    )
    assert loss(logits, logits.detach().sigmoid()) == 0
    loss(logits, torch.zeros(1, 1, 32, 32)).backward()
    assert logits.grad.abs().max() > 0


def test_the_stand_in_takes_resnet_18s_weights_and_never_learns(vgg_file, tmp_path):
    state = ResNet("basic", [2, 2, 2, 2], [64, 128, 256, 512], spatial_dims=2, bias_downsample=False).state_dict()
    torch.save(state, path := tmp_path / "resnet.pt")
    features = load_vgg(0.9, path, 12, STAND_IN).train()
    assert features(torch.rand(2, 1, 32, 32)).shape == (2, 128, 4, 4)
    assert all(torch.equal(weight, state[name]) for name, weight in features.state_dict().items())
    with pytest.raises(InputError, match="cannot be used as ResNet-18"):
        load_vgg(0.9, vgg_file, 12, STAND_IN)


def test_there_is_never_a_random_vgg(tmp_path):
    torch.save({"features.0.weight": torch.zeros(64, 3, 3, 3)}, tmp_path / "partial.pt")
    for name in ("absent.pt", "partial.pt"):
        with pytest.raises(InputError, match=name):
            load_vgg(0.9, tmp_path / name, 12)
    with pytest.raises(ValueError, match="trained VGG"):
        SegmentationLoss(mse=1, perceptual=1, dice=1, bounded=True)


@pytest.mark.parametrize("overlays", [(), ("paper.json",)])
@pytest.mark.parametrize("nodules", [[], [[9.0, 20, 13, 3.2]]], ids=["no positives", "one small nodule"])
def test_the_detector_loss_reaches_the_right_heads(overlays, nodules):
    config = read_config(BUNDLES / PARTS["detector"], "train.json", *overlays)
    network, loss = build(config, "network_def"), build(config, "loss")
    for second_stage in (False, True):
        image, truth = torch.rand(2, 1, 32, 32, 32), [torch.tensor(nodules).view(-1, 4), torch.zeros(0, 4)]
        total = loss(network, network.features(image), truth, [torch.zeros(0, 4)] * 2, second_stage=second_stage).total
        total.backward()
        assert total.isfinite() and network.stem[0].conv.weight.grad.abs().max() > 0
        assert (network.false_positive_head[0].weight.grad is not None) == (second_stage and bool(nodules))
