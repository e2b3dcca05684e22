def test_summary_lists_shapes_sizes_and_terms(make_model):
    model, lines = make_model(), []
    model.encoder.trainable = False
    model.summary(120, print_fn=lambda text, **_: lines.extend(text.splitlines()))
    generator_row = next(line for line in lines if "generator (Functional)" in line)
    cells = [cell.strip() for cell in generator_row.split("│")[2:-1]]
    assert cells == ["measurement (2,)", "generated (3,)", str((2 + 4 + 1) * 3)]
    assert lines[-3:] == ["Total params: 49", "Trainable params: 25", "Non-trainable params: 24"]
    text = "\n".join(lines)
    assert "10 x generated_penalty (GradientPenalty)" in text
    assert "(frozen)" in text
    assert "?" not in text
