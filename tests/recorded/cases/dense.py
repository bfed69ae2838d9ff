from tests.recorded.harness import Variants


@Variants(plain={}, tanh={"activation": "TANH"})
def case_fc(case, **options):
    layer = case.Build(case.core.layers.FCLayer, input_dim=3, output_dim=2, **options)
    return layer.FPropDefaultTheta(case.Floats(4, 3))
