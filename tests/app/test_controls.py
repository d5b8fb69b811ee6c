import re

from playwright.sync_api import expect

from tests.browser import read_plot_data, wait_until_drawn

TOOLTIP_JS = "element => getComputedStyle(element, '::after').content"


def press_tab_until_focused(tab, locator):
    for _ in range(60):
        tab.keyboard.press("Tab")
        if locator.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"the Tab key does not reach {locator}")


def test_a_page_works_from_the_keyboard(app, tab):
    tab.goto(f"{app}/spikes")
    wait_until_drawn(tab)
    press_tab_until_focused(tab, tab.get_by_label("Upload a file"))
    press_tab_until_focused(tab, slider := tab.locator("input[type=range]").first)
    expected_value = str(int(slider.input_value()) - 3)
    for _ in range(3):
        tab.keyboard.press("ArrowLeft")
    tab.wait_for_url(re.compile(f"history={expected_value}"))
    expect(slider).to_be_focused()
    expect(slider).to_have_value(expected_value)

    press_tab_until_focused(tab, tab.get_by_text("More settings"))
    tab.keyboard.press("Enter")
    expect(tab.get_by_label("Seed", exact=True)).to_be_visible()
    press_tab_until_focused(tab, figure := tab.locator(".figure").first)
    expect(figure).to_contain_text(re.compile(r"log loss[\d.]+ bits per spikeconstant rate: [\d.]+"))
    assert "Lower is better" in figure.evaluate(TOOLTIP_JS)

    press_tab_until_focused(tab, tab.get_by_role("tab").first)
    tab.keyboard.press("End")
    expect(tab.get_by_role("tab").last).to_have_attribute("aria-selected", "true")
    expect(tab.get_by_text("All 30,000 bins")).to_be_visible()
    press_tab_until_focused(tab, tab.get_by_role("button", name="Pin"))
    tab.keyboard.press("Space")
    expect(tab.get_by_role("button", name="Unpin")).to_be_focused()


def test_typing_survives_an_update_from_the_server(app, tab):
    tab.goto(f"{app}/planning")
    read_plot_data(tab, "optimal_path")
    tab.get_by_label("Goal", exact=True).fill("1,")
    tab.get_by_text("More settings").dispatch_event("click")  # without moving the focus
    expect(tab.get_by_label("Seed", exact=True)).to_be_visible()
    tab.keyboard.type("-2\n")
    tab.wait_for_url(re.compile(r"goal=1.0%2C-2.0"))
