<qgis version="3.22" styleCategories="LayerConfiguration|Symbology|Labeling|Forms" labelsEnabled="1">
  <renderer-v2 type="RuleRenderer">
    <rules>
      <rule symbol="0" label="Checked" filter="checked"/>
      <rule symbol="2" label="Square to scan for missed arrays" filter="NOT checked AND kind = 'square'"/>
      <rule symbol="1" label="Plot to check" filter="ELSE"/>
    </rules>
    <symbols>
      <symbol type="fill" name="0">
        <layer class="SimpleFill">
          <Option type="Map">
            <Option name="color" value="0,0,0,0" type="QString"/>
            <Option name="outline_color" value="0,200,120,255" type="QString"/>
            <Option name="outline_width" value="0.4" type="QString"/>
          </Option>
        </layer>
      </symbol>
      <symbol type="fill" name="1">
        <layer class="SimpleFill">
          <Option type="Map">
            <Option name="color" value="0,0,0,0" type="QString"/>
            <Option name="outline_color" value="0,220,255,255" type="QString"/>
            <Option name="outline_width" value="0.8" type="QString"/>
          </Option>
        </layer>
      </symbol>
      <symbol type="fill" name="2">
        <layer class="SimpleFill">
          <Option type="Map">
            <Option name="color" value="0,220,255,25" type="QString"/>
            <Option name="outline_color" value="0,220,255,255" type="QString"/>
            <Option name="outline_width" value="0.8" type="QString"/>
          </Option>
        </layer>
      </symbol>
    </symbols>
  </renderer-v2>
  <labeling type="simple">
    <settings>
      <text-style fieldName="plot" fontSize="10" textColor="0,0,0,255" textOpacity="1">
        <text-buffer bufferDraw="1" bufferSize="1" bufferColor="255,255,255,255" bufferOpacity="1"/>
      </text-style>
      <placement placement="1" quadOffset="4" centroidInside="1"/>
      <rendering drawLabels="1"/>
    </settings>
  </labeling>
  <editable>
    <field name="plot" editable="0"/>
    <field name="kind" editable="0"/>
    <field name="sample" editable="0"/>
  </editable>
  <previewExpression>"plot"</previewExpression>
</qgis>
